"""What is stored outside patches/: receipts, records and a waiting rebase."""
