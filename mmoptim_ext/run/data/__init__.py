"""A pass over a DataLoader, its workers and the random generators. It knows no Runner."""
