class Again:
    """Answers every reply, so that only `max_turns` or a cut reply ends an episode."""

    def reset(self, **row):
        return None

    def respond(self, reply):
        return "again"
