"""Sends speech to the running server, and checks the words.

speech.wav is from LibriVox's recording of Sense and Sensibility, which is in the public domain. CMU's
PocketSphinx cut it for its test data.
"""

import json
from pathlib import Path
from urllib.request import Request, urlopen

audio = Path(__file__).with_name("speech.wav").read_bytes()
request = Request("http://localhost:8000/transcribe", audio, {"Content-Type": "application/octet-stream"})
text = json.load(urlopen(request))["text"]
assert "might have been made still more respectable" in text.lower(), text
