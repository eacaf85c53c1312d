import sys

from covidnets.cli import main

sys.exit(main())
