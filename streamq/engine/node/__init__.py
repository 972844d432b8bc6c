"""One node's bytes, and the clients and other nodes that read and write them."""
