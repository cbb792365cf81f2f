"""The page in headless Chromium, against a real server, with a file as the microphone."""
