using System.Runtime.InteropServices;
using static OnnxGrad.Native;
using Metrics = System.Collections.Generic.IReadOnlyDictionary<string, double>;

namespace OnnxGrad;

/// <summary>Where a run stands, after a batch or at the end of an epoch.</summary>
/// <param name="Epoch">Counted from 1.</param>
/// <param name="Fraction">How much of the run is done, from 0 to 1.</param>
/// <param name="IsEndOfEpoch">Whether the epoch is over, and has been validated.</param>
/// <param name="Metrics">The epoch's "loss" so far, and at its end "val_loss" and the others.</param>
public sealed record FitProgress(long Epoch, double Fraction, bool IsEndOfEpoch, Metrics Metrics);

/// <summary>Trains a model in place, and keeps it alive.</summary>
public sealed unsafe class Trainer : IDisposable
{
    private readonly TrainerHandle handle;

    /// <summary>Held during a call that can be cancelled, since C has one such request for each trainer.</summary>
    private readonly object running = new();

    /// <summary>Without options, the loss, the optimizer and its rates follow from the model and the data.</summary>
    public Trainer(Model model, TrainerOptions? options = null)
    {
        using var chosen = Options.Open(options);
        Check(onnxgrad_trainer_create(model.Handle, chosen, out handle));
    }

    /// <summary>The updates that were applied.</summary>
    public long Steps => (long)Number("steps");

    /// <summary>The learning rate of the next update. Setting it ends any schedule.</summary>
    public double Lr
    {
        get => Number("lr");
        set => Check(onnxgrad_trainer_set_lr(handle, value));
    }

    /// <summary>Trains, and returns each epoch's metrics. If it fails, the updates until then stay.</summary>
    /// <param name="data">A path, or arrays.</param>
    /// <param name="options">The epochs, the checkpoint and so on.</param>
    /// <param name="progress">Hears of each batch and each epoch.</param>
    /// <param name="cancellationToken">Ends the run between two batches, and saves its checkpoint if it has one.</param>
    /// <param name="validation">Is evaluated after each epoch.</param>
    public IReadOnlyList<Metrics> Fit(Data data, FitOptions? options = null, IProgress<FitProgress>? progress = null,
        CancellationToken cancellationToken = default, Data? validation = null)
    {
        using var chosen = Options.Open(options);
        using DataHandle samples = data.Open(), heldOut = validation?.Open() ?? new();
        double fraction = 0;
        using var callback = new Callback<Metrics>(metrics =>
        {
            bool isBatch = metrics.TryGetValue("batch", out double batch);
            if (isBatch) fraction = (metrics["epoch"] - 1 + batch / metrics["batches"]) / metrics["epochs"];
            try
            {
                progress?.Report(new((long)metrics["epoch"], fraction, !isBatch, metrics));
            }
            catch
            {
                onnxgrad_trainer_cancel(handle);
                throw;
            }
        });
        using var history = Cancellable(cancellationToken, () =>
        {
            Check(onnxgrad_trainer_watch(handle, progress is null ? null : &OnMetrics, callback.Context));
            callback.Check(onnxgrad_trainer_fit(handle, samples, heldOut, chosen, &OnMetrics, callback.Context,
                out var columns), cancellationToken);
            return columns;
        });
        return [.. Enumerable.Range(0, history.Any() ? (int)history.Shape("epoch")[0] : 0).Select(history.Numbers)];
    }

    /// <summary><see cref="Fit"/> on a thread of its own.</summary>
    public Task<IReadOnlyList<Metrics>> FitAsync(Data data, FitOptions? options = null,
        IProgress<FitProgress>? progress = null, CancellationToken cancellationToken = default, Data? validation = null) =>
        Task.Factory.StartNew(() => Fit(data, options, progress, cancellationToken, validation), cancellationToken,
            TaskCreationOptions.LongRunning, TaskScheduler.Default);

    /// <summary>Gives "loss", "accuracy" if there are classes, and the task's own metrics.</summary>
    public Metrics Evaluate(Data data, long? batchSize = null, CancellationToken cancellationToken = default)
    {
        using var chosen = Options.Open(new FitOptions { BatchSize = batchSize });
        using var samples = data.Open();
        using var metrics = Cancellable(cancellationToken, () =>
        {
            Check(onnxgrad_trainer_evaluate(handle, samples, chosen, out var results), cancellationToken);
            return results;
        });
        return metrics.Numbers();
    }

    /// <summary>One update. Returns the loss before it.</summary>
    /// <param name="batch">The model's inputs, and "labels".</param>
    /// <param name="outputGradients">Those of a loss that is computed elsewhere.</param>
    public double Step(Tensors batch, Tensors? outputGradients = null)
    {
        Check(onnxgrad_trainer_step(handle, batch.Handle, outputGradients?.Handle ?? None, out double loss));
        return loss;
    }

    /// <summary>The gradients that <see cref="Step"/> would use. Nothing changes.</summary>
    public Tensors Gradients(Tensors batch, Tensors? outputGradients = null)
    {
        Check(onnxgrad_trainer_gradients(handle, batch.Handle, outputGradients?.Handle ?? None, out var gradients));
        return new(gradients);
    }

    /// <summary>Writes a checkpoint, as a safetensors file.</summary>
    public void Save(string path) => Check(onnxgrad_trainer_save(handle, path));

    /// <summary>Loads all of a checkpoint, or nothing.</summary>
    public void Restore(string path) => Check(onnxgrad_trainer_restore(handle, path));

    /// <summary>Writes standard ONNX for inference: a folder if the model came from one, or else a file.</summary>
    public void Export(string path) => Check(onnxgrad_trainer_export(handle, path));

    /// <summary>What <see cref="Export"/> would write as one file.</summary>
    public byte[] ExportBytes()
    {
        Check(onnxgrad_trainer_export_bytes(handle, out var bytes));
        return Take<byte>(bytes);
    }

    /// <summary>Forgets the optimizer's state.</summary>
    public void Reset() => Check(onnxgrad_trainer_reset(handle));

    /// <inheritdoc/>
    public void Dispose() => handle.Dispose();

    private static TensorsHandle None { get; } = new();

    [UnmanagedCallersOnly]
    private static void OnMetrics(nint metrics, nint context) => Callback<Metrics>.Call(context, () =>
    {
        using var borrowed = new Tensors(new TensorsHandle());
        Marshal.InitHandle(borrowed.Handle, metrics);
        try
        {
            return borrowed.Numbers();
        }
        finally
        {
            borrowed.Handle.SetHandleAsInvalid();
        }
    });

    private Tensors Cancellable(CancellationToken token, Func<TensorsHandle> work)
    {
        lock (running)
        {
            token.ThrowIfCancellationRequested();
            onnxgrad_trainer_uncancel(handle);
            using (token.Register(() => onnxgrad_trainer_cancel(handle))) return new(work());
        }
    }

    private double Number(string key)
    {
        Check(onnxgrad_trainer_get(handle, key, out double value));
        return value;
    }
}
