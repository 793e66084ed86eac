// Runs beside a linear model of three features and four classes, and a tiny language model.
using System.Globalization;
using System.Runtime.CompilerServices;
using OnnxGrad;

CultureInfo.CurrentCulture = new CultureInfo("") { NumberFormat = { NumberDecimalSeparator = "," } };

using var model = Model.Load(File.ReadAllBytes("model.onnx"));
Holds(model.Inputs is ["x"] && model.Outputs is ["y"] && model.Parameters.Contains("w"));
using var weights = new Tensors { { "w", new float[] { 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0 }, 3, 4 } };
model.SetWeights(weights);

// Arrays are read where they lie, also after the collector has moved what it can.
float[] x = [1, 2, 3, 6, 5, 4];
using var inputs = new Tensors { { "x", x, 2, 3 } };
float before = model.Run(inputs).Get<float>("y")[0];
GC.Collect();
x[0] += 8;
Holds(Math.Abs(FirstAfterCollecting(model, inputs) - before - 8) < 1e-5);
using (var outputs = model.Run(inputs))
{
    Holds(outputs.Shape("y") is [2, 4]);
    Throws<InvalidCastException>("holds Single", () => outputs.Get<long>("y"));
}
Throws<OnnxGradException>("takes 24 bytes", () => inputs.Add("x", new float[5], 2, 3));
Holds(IsFreedAfterDispose());

using var batch = new Tensors { { "x", x, 2, 3 }, { "labels", new long[] { 3, 1 }, 2 } };
using var trainer = new Trainer(model, new() { Optimizer = "sgd", Lr = 0.015625, Trainable = ["w"] });
using (var gradients = trainer.Gradients(batch))
{
    double loss = trainer.Step(batch);
    using var stepped = model.GetWeights("w");
    Holds(stepped.Get<float>("w")[0] == 1 - gradients.Get<float>("w")[0] / 64);
    Holds(trainer.Evaluate(batch)["loss"] < loss && trainer.Steps == 1 && trainer.Lr == 0.015625);
}

var seen = new List<FitProgress>();
var history = trainer.Fit(batch, new() { Epochs = 100, BatchSize = 1, Quiet = true }, new Now(seen.Add), validation: batch);
Holds(history.Count == 100 && history[^1]["val_accuracy"] == 1 && seen.Count == 300);
Holds(seen[0] is { Epoch: 1, Fraction: 0.005, IsEndOfEpoch: false } && seen[^1] is { Fraction: 1, IsEndOfEpoch: true });
Holds(model.Predict(inputs) is [{ Label: "3", Score: > 0.5 }, { Label: "1" }]);

// A cancelled run saves its checkpoint, and neither that nor an exception ends the next run.
var endless = new FitOptions { Epochs = 1 << 30, Quiet = true, Checkpoint = "état.safetensors" };
using var stop = new CancellationTokenSource();
Task fitting = trainer.FitAsync(batch, endless, new Now(_ => stop.Cancel()), stop.Token);
Throws<OperationCanceledException>("", () => fitting.GetAwaiter().GetResult());
Holds(fitting.IsCanceled);
Throws<FormatException>("mine", () => trainer.Fit(batch, new() { Quiet = true }, new Now(_ => throw new FormatException("mine"))));
Holds(trainer.Fit(batch, new() { Quiet = true }).Count == 1);
long steps = trainer.Steps;
trainer.Restore("état.safetensors");
Holds(trainer.Steps < steps);
Holds(Model.Load(trainer.ExportBytes()).Predict(inputs)[0].Label == "3");

Throws<OnnxGradException>("нет.onnx: cannot open the file", () => Model.Load("нет.onnx"));
Throws<OnnxGradException>("at least 1", () => trainer.Fit(batch, new() { BatchSize = 0 }));
Throws<ArgumentException>("NUL", () => trainer.Export("model.onnx\0.other"));
model.Dispose();
Throws<ObjectDisposedException>("", () => model.Run(inputs));
Holds(double.IsFinite(trainer.Step(batch)));

using var chat = Model.Load("lm");
using var tokenizer = new Tokenizer(chat);
Holds(tokenizer.Encode("ab") is [7, 8] && tokenizer.Decode([7, 8]) == "ab" && tokenizer.Encode("") is []);
Holds(new Tokenizer("lm").Chat([new("user", "hi")], addGenerationPrompt: true) == "<user>hi<end>\n<bot>");
File.WriteAllLines("chats.jsonl", Enumerable.Repeat(
    """{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]}""", 16));
new Trainer(chat, new() { Lr = 0.01 }).Fit(new Data("chats.jsonl", new() { MaxLength = 64 }), new() { Epochs = 40, Quiet = true });
var pieces = new List<string>();
Holds(chat.Generate("hi", onText: pieces.Add) == "yes" && pieces is ["y", "e", "s"]);
Holds(chat.Generate([new Message("user", "hi")], new() { MaxTokens = 2 }) == "ye");
Holds(chat.PredictTexts(["hi"]) is [{ Reply: "yes", Label: null, Values: [] }]);
using var enough = new CancellationTokenSource();
Throws<OperationCanceledException>("", () => chat.Generate("hi", null, _ => enough.Cancel(), enough.Token));
Console.WriteLine("all hold");

static float FirstAfterCollecting(Model model, Tensors inputs)
{
    ReadOnlySpan<float> span = model.Run(inputs).Get<float>("y");
    GC.Collect();
    GC.WaitForPendingFinalizers();
    return span[0];
}

static bool IsFreedAfterDispose()
{
    static WeakReference Lent()
    {
        float[] values = [1];
        using var tensors = new Tensors { { "x", values } };
        return new(values);
    }
    WeakReference lent = Lent();
    GC.Collect();
    return !lent.IsAlive;
}

static void Holds(bool condition, [CallerArgumentExpression(nameof(condition))] string text = "")
{
    if (!condition) throw new InvalidOperationException($"this does not hold: {text}");
}

static void Throws<T>(string part, Action work) where T : Exception
{
    try
    {
        work();
    }
    catch (T exception) when (exception.Message.Contains(part))
    {
        return;
    }
    throw new InvalidOperationException($"no {typeof(T).Name} was thrown");
}

/// <summary>Unlike Progress, it reports on the caller's thread.</summary>
sealed class Now(Action<FitProgress> action) : IProgress<FitProgress>
{
    public void Report(FitProgress value) => action(value);
}
