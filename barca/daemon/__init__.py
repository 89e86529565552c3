"""The resident engine, which keeps Ray and a spare runner ready between commands."""
