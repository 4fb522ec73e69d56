import sys

from endpointsync.cli import main

sys.exit(main())
