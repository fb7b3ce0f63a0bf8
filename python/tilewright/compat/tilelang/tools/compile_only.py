import sys

from tilewright.tools.compile_only import *

if __name__ == "__main__":
    sys.exit(main())
