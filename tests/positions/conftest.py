from tests.support import compile_quickly  # noqa: F401
