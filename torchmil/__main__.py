"""``python -m torchmil``."""

from torchmil.cli import main

if __name__ == "__main__":
    main()
