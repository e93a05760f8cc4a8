"""The settings that decide a result's bytes."""
