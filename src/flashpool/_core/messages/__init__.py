"""Messages: what a graph layer works out for each edge, between its gathers and its scatter.

An edge is an *item*, and each *index* names a row for every item, as the two ends of the edges do. A `Term`
is a row of numbers for each item. A `Message` is some terms, and the rows into which they are added.

The gradient of a message is a message too, so one kernel serves both directions, and every order.
"""
