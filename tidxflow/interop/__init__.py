"""Other tools' formats, and exports."""
