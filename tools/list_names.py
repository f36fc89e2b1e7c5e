"""Print docs/python.md, from the signatures and docstrings of `samebits.__all__`."""

import inspect

import samebits

WIDTH = 100


def declaration(name, value):
    """The call with its types, with one parameter a line if it is long."""
    signature = inspect.signature(value)
    parameters = []
    has_star = False
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            parameters.append("*")
            has_star = True
        if parameter.name not in ("self", "unexpected"):  # `portable` takes the latter only to refuse it kindly.
            parameters.append(parameter_text(parameter))
    returns = ""
    if not inspect.isclass(value):
        returns = f" -> {type_text(signature.return_annotation)}"
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){returns}"])


def parameter_text(parameter):
    text = f"{parameter.name}: {type_text(parameter.annotation)}"
    if parameter.default is not parameter.empty:
        text += f" = {parameter.default!r}"
    return text


def type_text(annotation):
    if isinstance(annotation, str):
        return annotation
    return inspect.formatannotation(annotation)


def is_exception(value):
    return inspect.isclass(value) and issubclass(value, Exception)


def members(value):
    if inspect.ismodule(value):
        return {name: getattr(value, name) for name in value.__all__}
    if inspect.isclass(value):
        return {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
        }
    return {}


def describe(name, value, level):
    text = inspect.getdoc(value)
    if not text:
        raise SystemExit(f"samebits.{name} is public, and has no docstring")
    print(f"\n{'#' * level} {name}\n")
    if callable(value) and not is_exception(value):
        print(f"```\n{declaration(name, value)}\n```\n")
    print(text)
    for member_name, member in members(value).items():
        describe(f"{name}.{member_name}", member, level + 1)


public = {name: getattr(samebits, name) for name in sorted(samebits.__all__, key=str.lower)}
print("# Python names\n")
print("These are all the public names of `samebits`, but for [the frameworks' classes](frameworks.md).")
print("`make reference` writes this page from the code. The finer points")
print("are under [seeds and tests](in-process.md), [exact training](training.md), [portable kernels](kernels.md) and")
print("[language models](llm.md#sampler).")
for name, value in public.items():
    if not is_exception(value):
        describe(name, value, 2)
print("\n## Errors and warnings")
for name, value in public.items():
    if is_exception(value):
        describe(name, value, 3)
