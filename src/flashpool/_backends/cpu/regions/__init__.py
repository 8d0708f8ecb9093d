"""Plans the operations on regions. Each is a survey of the boxes, and then one kernel."""

from torch import Tensor

from flashpool._backends.cpu import recipes
from flashpool._backends.cpu.jit.instruction_sets import InstructionSet
from flashpool._backends.cpu.jit.launch import Launch
from flashpool._backends.cpu.recipes import Recipe, Step
from flashpool._backends.cpu.regions import backward, forward, survey, take
from flashpool._backends.cpu.regions.job import RegionJob
from flashpool._core.contract import Plan, Run
from flashpool._core.regions import RegionOperation, RegionProblem


def recipe(
    operation: RegionOperation, problem: RegionProblem, isa: InstructionSet, strides: tuple[int, ...] = ()
) -> Recipe:
    """`strides` are those of the first operand, if they are not its slot's."""
    job, strides = RegionJob.of(problem), strides or problem.slots(operation)[0][0].strides
    launch: Launch
    match operation:
        case RegionOperation.POOL | RegionOperation.POOL_WITH_WINNERS:
            name, launch = "regions", forward.launch(job, strides, len(operation.results) > 1, isa)
        case RegionOperation.BACKWARD:
            name, launch = "regions_backward", backward.launch(job, problem.pooling.channels_last, isa)
        case RegionOperation.TAKE:
            name, launch = "take_winners", take.launch(job, strides)
    # The ledger is the one temporary, and the kernel takes it in place of the boxes.
    boxes, ledger = 1, launch.tensors
    steps = (
        Step("survey", survey.launch(job), (boxes, ledger)),
        Step(name, launch, (0, ledger, *range(2, launch.tensors))),
    )
    return Recipe(steps, (survey.ledger_bytes(job),))


def plan(operation: RegionOperation, problem: RegionProblem) -> Plan:
    isa, slots = recipes.chosen_set(), problem.slots(operation)

    def compiled(steps: Recipe) -> Run:
        return _naming_lack_of_memory(recipes.on_tensors(recipes.runner(steps, isa), slots), problem)

    def restride(strides: tuple[int, ...]) -> Run:
        return compiled(recipe(operation, problem, isa, strides))

    dense = recipe(operation, problem, isa, slots[0][0].strides)
    takes_any_strides = operation in (RegionOperation.POOL, RegionOperation.POOL_WITH_WINNERS)
    return Plan(dense.name, compiled(dense), restride if takes_any_strides else None)


def _naming_lack_of_memory(run: Run, problem: RegionProblem) -> Run:
    """The tables of a box's bins can need far more memory than the result."""

    def run_or_refuse(*tensors: Tensor) -> bool | None:
        try:
            return run(*tensors)
        except MemoryError as error:
            function, bins = problem.pooling.function, tuple(problem.pooling.bins)
            raise RuntimeError(
                f"{function}: the scratch memory for {bins} bins cannot be allocated"
            ) from error

    return run_or_refuse
