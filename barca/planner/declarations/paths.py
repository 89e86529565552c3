"""What stands for `pathlib.Path` in a constant. Few projects need it, and `pathlib` is slow to import."""

import os
from pathlib import PurePosixPath


class Path(PurePosixPath):
    """It can neither read nor write."""

    def resolve(self) -> "Path":
        if not self.is_absolute():
            raise ValueError("a relative path resolves against the working directory")
        return Path(os.path.realpath(self))
