"""Past faults, each as a patch to today's code that a test must catch."""
