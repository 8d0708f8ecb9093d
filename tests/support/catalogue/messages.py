"""The kernel for messages. The size is the width of a head."""

import torch

from flashpool._core.messages import stages
from flashpool._core.messages.message import OWN, SHARED, Message, Output, Rows
from flashpool._core.messages.problem import MessageOperation, MessageProblem
from flashpool._core.messages.terms import Strided, apply, collect, read, statistic, view, where
from flashpool._torch.decompositions import messages as composition
from flashpool._torch.tensors import DTYPES
from support.catalogue.entry import Entry
from support.oracle import Expected
from support.problems import torch_slots

FORWARD, BACKWARD = MessageOperation
HEADS, COUNTS = 3, (9, 14, 131)


def attention(size, reduce):
    """It has an operand in each kind of place, a sum along a row and a softmax."""
    width, heads = HEADS * size, Strided.of((HEADS, size), (1, 0))
    operands = tuple(Rows(place, (HEADS, size)) for place in (0, 1, OWN, SHARED))
    target, source, edge, shared = (read(number, width) for number in range(4))
    mixed = target + source + edge
    scores = collect(HEADS, [(where(mixed > 0, mixed, mixed * 0.25) * shared, heads)]) / size
    powers = apply("exp", scores - statistic(apply("detach", scores), "max", 0))
    rows = view(powers / statistic(powers, "sum", 0), heads) * source
    return Message(operands, (Output(rows, operands[0], reduce),), (False, True))


class MessageOracle:
    """For `contract.check`."""

    def __init__(self, problem, generator, special):
        self.problem, self.generator = problem, generator

    def case(self, operation):
        message, counts, _, _ = self.problem
        slots = torch_slots(operation, self.problem)[0][: len(message.operands)]
        # Kept statistics are divided by, so all numbers are positive and none is small.
        numbers = [torch.randint(2, 9, slot.shape, generator=self.generator).double() / 4 for slot in slots]
        indices = [torch.randint(rows, counts[OWN:], generator=self.generator) for rows in counts[:OWN]]
        for index, rows in zip(indices, counts, strict=False):
            index[0], index[-1] = 0, rows - 1
        results = composition.evaluate(message, numbers, indices, counts)
        expected = [Expected(each, 1e-4 * (1 + each.abs().max().expand_as(each))) for each in results]
        return [*numbers, *indices, torch.tensor(counts)], expected

    def objectionable(self, operation, operands):
        for number, rows in enumerate(self.problem.counts[:OWN], len(self.problem.message.operands)):
            for entry in rows, -rows - 1:
                wrong = operands[number].clone()
                wrong[-1] = entry
                yield [*operands[:number], wrong, *operands[number + 1 :]]


def entry(operation, reduce, sizes):
    def problem(size, dtype):
        training = stages.for_training(attention(size, reduce), (True,) * 4)
        message = (
            training.forward if operation is FORWARD else stages.for_inference(training.backward.message)
        )
        return MessageProblem(message, COUNTS, DTYPES[dtype], torch.device("cpu"))

    return Entry("messages", operation, f"attention-{reduce}", problem, torch.float32, MessageOracle, sizes)


ENTRIES = [entry(BACKWARD, "sum", (1, 19)), entry(FORWARD, "max", (5, 200)), entry(FORWARD, "mean", (19,))]
