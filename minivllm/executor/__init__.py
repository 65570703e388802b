"""The executor starts and stops workers, as child processes or on Ray."""
