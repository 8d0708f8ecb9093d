"""A call written with a shape in place of its input, such as `max_pool2d(8x64x56x56[:, :32], 3, 2)`."""

import ast
import inspect
import re
from typing import Any, NamedTuple, Self

import torch

import flashpool

EXAMPLE = "max_pool2d(8x64x112x112, 3, stride=2, padding=1)"
SIZES = r"\s*\d+(?:\s*,\s*\d+)+\s*,?\s*"
# The benchmark writes 2x8x32x32. Python prints (2, 8, 32, 32), [2, 8, 32, 32] or torch.Size([2, 8, 32, 32]).
SHAPE = rf"\d+(?:x\d+)+|\({SIZES}\)|\[{SIZES}\]|torch\.Size\(\[{SIZES}\]\)"
CALL = re.compile(rf"(?:[\w.]+\.)?(\w+pool[123]d)\(\s*({SHAPE})(.*)\)", re.DOTALL)
VIEWS = ("transpose", "permute", "expand")


class WrittenCall(NamedTuple):
    name: str
    operator: str
    shape: tuple[int, ...]
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()
    view: str = ""  # what follows the shape, such as "[:, :32]" or ".transpose(2, 3)"

    @classmethod
    def parse(cls, call: str, name: str | None = None) -> Self:
        match = CALL.fullmatch(call.strip())
        if not match or not hasattr(flashpool, match[1]):
            raise ValueError(f"{call!r} is not a suite, a named case, or a call such as {EXAMPLE!r}")
        shape = tuple(map(int, re.findall(r"\d+", match[2])))
        try:
            node: Any = ast.parse(f"call(input{match[3]})", mode="eval").body
            input, *others = node.args
            arguments = tuple(map(ast.literal_eval, others))
            keywords = tuple((keyword.arg, ast.literal_eval(keyword.value)) for keyword in node.keywords)
        except (SyntaxError, ValueError, AttributeError):
            raise ValueError(f"the arguments in {call!r} must be Python literals") from None
        view = ast.unparse(input).removeprefix("input")
        return cls(name or call, match[1], shape, arguments, keywords, view)

    @property
    def call(self) -> str:
        """The text that `parse` takes."""
        parts = ["x".join(map(str, self.shape)) + self.view, *map(repr, self.arguments)]
        return f"{self.operator}({', '.join(parts + [f'{key}={value!r}' for key, value in self.keywords])})"

    @property
    def rank(self) -> int:
        return int(self.operator[-2])

    @property
    def family(self) -> str:
        """The operator's name up to its rank: "max", "adaptive_avg", "max_un" and so on."""
        return self.operator[: -len("pool2d")].rstrip("_")

    @property
    def selects(self) -> bool:
        """Whether one element of each window wins."""
        return self.family.endswith(("max", "min"))

    @property
    def settings(self) -> dict[str, Any]:
        """Every parameter of the operator by name, defaults included. Tensors are None."""
        tensors = [None] * (2 if self.family == "max_un" else 1)
        signature = inspect.signature(getattr(flashpool, self.operator))
        bound = signature.bind(*tensors, *self.arguments, **dict(self.keywords))
        bound.apply_defaults()
        return bound.arguments

    def viewed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The call's input, from a tensor of its shape."""

        def value(node: ast.expr | None) -> Any:
            match node:
                case None:
                    return None
                case ast.Name("input"):
                    return tensor
                case ast.Subscript(whole, part):
                    return value(whole)[value(part)]
                case ast.Slice(start, end, step):
                    return slice(value(start), value(end), value(step))
                case ast.Tuple(items):
                    return tuple(map(value, items))
                case ast.Call(ast.Attribute(whole, method), arguments, []) if method in VIEWS:
                    return getattr(value(whole), method)(*map(value, arguments))
                case ast.Constant() | ast.UnaryOp():
                    return ast.literal_eval(node)
            raise ValueError(f"in {self.call!r}, only slices and {', '.join(VIEWS)} may follow the shape")

        view: torch.Tensor = value(ast.parse(f"input{self.view}", mode="eval").body)
        return view
