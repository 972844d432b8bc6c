"""With the folder above on PYTHONPATH, this plays Mooncake's Ascend wheel."""
