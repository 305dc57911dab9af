from tests.helpers import compile_quickly  # noqa: F401
