"""Lists, follows, stops and cleans runs. These tools need only the runs' storage, so they work under any launcher."""
