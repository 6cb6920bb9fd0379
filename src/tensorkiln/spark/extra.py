"""How a module that is built on PySpark says that it is missing."""

from tensorkiln.errors import TensorkilnError


class NoPySparkError(TensorkilnError, ModuleNotFoundError):
    """Also an ImportError, for programs that catch one around the import."""


def no_pyspark(module: str) -> NoPySparkError:
    return NoPySparkError(f"{module} needs PySpark. Install tensorkiln's extra `spark`.", name="pyspark")
