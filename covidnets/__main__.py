import sys

from covidnets.commands.main import main

sys.exit(main())
