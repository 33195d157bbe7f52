"""What a caller gets: results, their texts, and traces."""
