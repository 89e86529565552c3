"""`barca sql`: which views there are, which result each reads, and running a query over them."""
