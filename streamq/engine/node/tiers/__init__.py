"""Where a node keeps its copies of units: HBM, DRAM or SSD."""
