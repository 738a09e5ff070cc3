"""How users name a file or a folder. `--help` needs this type, so its module imports nothing heavy."""

import os

Location = str | os.PathLike[str]
