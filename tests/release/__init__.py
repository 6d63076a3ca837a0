"""What earlier releases promised and stored, in a folder for each. See record.py."""
