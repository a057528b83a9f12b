import sys

from gender_torch.cli import main

sys.exit(main())
