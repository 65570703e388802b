"""The executor starts and stops child processes; its workers hold the model and run the steps."""
