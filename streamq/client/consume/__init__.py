"""A consumer: its options, its prefetching thread, and the rules of iteration."""
