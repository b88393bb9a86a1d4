"""Asks service.cpp, from any version of torch."""

import torch

import cudashare


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with cudashare.Writer("requests") as requests:
        # The service opens its channel with its first answer.
        answers = cudashare.Reader("answers", reconnect=True)
        # Shapes may change from frame to frame.
        for rows in range(1, 9):
            requests.send(torch.full((rows, 4), float(rows)).to(device))
            y = answers.recv(timeout=60).data
            print(f"{rows} gives {y.cpu().mean():g}, as {tuple(y.shape)} on {y.device.type}")


if __name__ == "__main__":
    main()
