"""What users state, and the one record that the rest of the library reads it from."""
