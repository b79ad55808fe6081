"""Reads report.html as a browser would."""

from html.parser import HTMLParser

MARKUP = '</td><script>x</script><img src="http://127.0.0.1:9/a">{{ 7 * 7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def curves(self):
        return [
            [tuple(map(float, xy.split(","))) for xy in each["points"].split()]
            for tag, each in self.tags
            if tag == "polyline"
        ]
