"""How a process finds the other ranks: launchers, their hosts, and a host's sockets."""
