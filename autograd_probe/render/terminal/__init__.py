"""The parts of the text report. `render.text` puts them together."""
