"""Hold the rule that a study's choices are made once, in `silonorm.study`. `make lint` runs this.

Any other module gets what it needs from the task, the method's plan or the resolved study. A site's
`policy.secure` and a stored result's record of what happened are no such choices.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from silonorm.methods import METHODS, Method
from silonorm.tasks import TASKS

PACKAGE = Path(__file__).parent.parent / "custom" / "silonorm"
# Each tells whether a study's sums are masked.
SECURE_KEYS = {"secure", "sums", "most_in_a_sum"}


def main() -> int:
    found = [
        f"{path.relative_to(PACKAGE.parent.parent)}:{line}: it {fault}. Leave that to silonorm.study."
        for path in sorted(PACKAGE.rglob("*.py"))
        if not path.is_relative_to(PACKAGE / "study")
        for line, fault in faults(path.read_text(encoding="utf-8"))
    ]
    print("\n".join(found) or "Every choice is made in silonorm.study.")
    return 1 if found else 0


def faults(source: str) -> list[tuple[int, str]]:
    module = ast.parse(source)
    constants = {
        ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)
    }
    found, methods = set(), _subclasses(Method)
    for node in ast.walk(module):
        for text in _compared_texts(node, constants):
            if text in TASKS or text in METHODS:
                found.add((node.lineno, f"compares with the name {text!r}"))
        for name in _tested_classes(node) & methods:
            found.add((node.lineno, f"tests for the method class {name}"))
        for condition in _conditions(node):
            if key := _key_of_the_study(condition):
                found.add((condition.lineno, f"tests the study's `{key}`"))
    return sorted(found)


def _compared_texts(node: ast.AST, constants: dict[str, ast.expr]) -> Iterator[object]:
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    else:
        operands = [node.value] if isinstance(node, ast.MatchValue) else []
    for operand in operands:
        value = constants.get(ast.unparse(operand), operand)
        yield from (each.value for each in getattr(value, "elts", [value]) if isinstance(each, ast.Constant))


def _tested_classes(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
        named = ast.walk(node.args[1])
    else:
        named = [node.cls] if isinstance(node, ast.MatchClass) else []
    return {ast.unparse(each).rpartition(".")[2] for each in named}


def _subclasses(kind: type) -> set[str]:
    return {name for each in kind.__subclasses__() for name in (each.__name__, *_subclasses(each))}


def _conditions(node: ast.AST) -> list[ast.expr]:
    """The expressions whose truth or value `node` tests."""
    match node:
        case (
            ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Match(test) | ast.UnaryOp(ast.Not(), test)
        ):
            return [test]
        case ast.BoolOp(_, tests) | ast.comprehension(ifs=tests) | ast.Call(ast.Name("bool"), tests):
            return tests
        case ast.Compare(left, _, others):
            # `number == study.rounds` only finds the last round.
            has_zero = any(ast.unparse(each) == "0" for each in (left, *others))
            return [each for each in (left, *others) if has_zero or getattr(each, "attr", "") != "rounds"]
    return []


def _key_of_the_study(condition: ast.expr) -> str | None:
    """`rounds` is 0 in a study that only scores a model."""
    if not isinstance(condition, ast.Attribute) or condition.attr not in {*SECURE_KEYS, "rounds"}:
        return None
    return condition.attr if ast.unparse(condition.value).endswith(("study", "privacy")) else None


if __name__ == "__main__":
    sys.exit(main())
