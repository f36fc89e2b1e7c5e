"""A training program for the tests of recordings, in which the environment can plant a fault."""

OPS = ("--detail", "ops", "--op-steps", "36:38")
TRAIN = """
    import os, signal, time
    import torch, samebits
    from torch import nn

    FAULT, WHEN = os.getenv("FAULT"), os.getenv("WHEN", "before the forward pass")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4, momentum=0.9)
    x = torch.randn(32, 8)
    y = x[:, :1] * x[:, 1:2]

    def plant(when):
        if step != 37 or when != WHEN:
            return
        weight = model[2].weight.data.view(-1)
        weight[5] = 0.0
        if FAULT == "ulp":
            weight[3] = torch.nextafter(weight[3], torch.tensor(9.0))  # ulp
        if FAULT == "swap":
            weight[[0, 1]] = weight[[1, 0]]  # swap
        if FAULT == "sign":
            weight[5].neg_()  # sign
        if FAULT == "kill":
            os.kill(os.getpid(), signal.SIGKILL)

    for step in range(int(os.getenv("STEPS", 100))):
        if FAULT == "log":
            print(model[0].weight.norm().item())
        plant("before the forward pass")
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        plant("before the update")
        optimizer.step()
        samebits.watch("loss", loss)
        if FAULT == "timing" or os.getenv("TIMING"):
            torch.tensor(time.perf_counter_ns()).item()
        if step == 50 and os.getenv("HANG"):
            time.sleep(3600)
    torch.save(model.state_dict(), "model.pt")
    print(samebits.fingerprint(model))
"""
