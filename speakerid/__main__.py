from speakerid.cli import run

if __name__ == "__main__":  # The server's worker processes import this module.
    run()
