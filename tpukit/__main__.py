import sys

from tpukit.cli.main import main

sys.exit(main())
