"""A model that a team already has. Its boxes serve for each matching label until the quick detector's are better."""
