"""The names in a storage that all of its runs share. Each begins with a dot, which no run's name does."""

TOKENS_FOLDER = ".raytrain-tokens"
AUDITS_FOLDER = ".raytrain-audits"
