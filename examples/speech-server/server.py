"""Turns speech into text: POST a WAV, FLAC, Ogg or MP3 file to /transcribe."""

import io
from typing import Annotated

import soundfile
import soxr
import torch
from fastapi import Body, FastAPI, HTTPException
from transformers import pipeline

RATE = 16_000
device = "cuda" if torch.cuda.is_available() else "cpu"
recognise = pipeline("automatic-speech-recognition", model="openai/whisper-tiny", device=device)
app = FastAPI()


@app.get("/health")
def health() -> dict[str, str]:
    return {"device": device}


@app.post("/transcribe")
def transcribe(audio: Annotated[bytes, Body(media_type="application/octet-stream")]) -> dict[str, str]:
    try:
        samples, rate = soundfile.read(io.BytesIO(audio), dtype="float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise HTTPException(400, error.error_string) from None
    result = recognise(soxr.resample(samples.mean(axis=1), rate, RATE), return_timestamps=True)
    return {"text": result["text"].strip()}
