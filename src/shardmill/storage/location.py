"""How users name a file or a folder. It stands alone because `--help` needs it, and must import nothing heavy."""

import os

Location = str | os.PathLike[str]
