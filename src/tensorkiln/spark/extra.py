"""Makes the error of a module that needs PySpark where it is not installed."""

from tensorkiln.errors import TensorkilnError


class NoPySparkError(TensorkilnError, ModuleNotFoundError):
    """Raised when PySpark is missing. It is an ImportError too, for programs that catch one."""


def no_pyspark(module: str) -> NoPySparkError:
    return NoPySparkError(f"{module} needs PySpark. Install tensorkiln's extra `spark`.", name="pyspark")
