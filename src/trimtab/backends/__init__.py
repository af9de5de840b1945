"""All knowledge of array libraries."""
