"""Reads a report's HTML as a browser would."""

from html.parser import HTMLParser


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def bars(self):
        """Their lengths, in percent."""
        styles = (attributes.get("style", "") for _, attributes in self.elements)
        return [float(style.removeprefix("width:").rstrip("%")) for style in styles if style.startswith("width:")]
