"""The recipes of the operations on regions. Each sorts the boxes, and then runs one kernel."""

from flashpool._core.regions import RegionOperation, RegionProblem
from flashpool._cpu.recipes import Recipe, Step, Variant
from flashpool._cpu.regions import backward, forward, sort_boxes, take
from flashpool._cpu.regions.job import RegionJob
from flashpool._jit.launch import Launch


def recipe(operation: RegionOperation, problem: RegionProblem, variant: Variant) -> Recipe | None:
    if variant.strides is not None and operation not in (
        RegionOperation.POOL,
        RegionOperation.POOL_WITH_WINNERS,
    ):
        return None
    job, isa = RegionJob.of(problem, by_height=operation is RegionOperation.BACKWARD), variant.isa
    strides = variant.strides or operation.slots(problem)[0][0].strides
    launch: Launch
    match operation:
        case RegionOperation.POOL | RegionOperation.POOL_WITH_WINNERS:
            name, launch = "regions", forward.launch(job, strides, len(operation.results) > 1, isa)
        case RegionOperation.BACKWARD:
            name, launch = "regions_backward", backward.launch(job, problem.regions.channels_last, isa)
        case RegionOperation.TAKE:
            name, launch = "take_winners", take.launch(job, strides)
    # The box table is the one temporary, and the kernel takes it in place of the boxes.
    boxes, box_table = 1, launch.tensors
    steps = (
        Step("sort_boxes", sort_boxes.launch(job), (boxes, box_table)),
        Step(name, launch, (0, box_table, *range(2, launch.tensors))),
    )
    return Recipe(steps, (sort_boxes.box_table_bytes(job),))
