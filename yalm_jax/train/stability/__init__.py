"""What keeps a run alive: the guard, rollbacks, the watchdog and stop signals."""
