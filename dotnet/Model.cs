using System.Runtime.InteropServices;
using System.Text;
using static OnnxGrad.Native;

namespace OnnxGrad;

/// <summary>An ONNX model. Calls from several threads take turns.</summary>
public sealed unsafe class Model : IDisposable
{
    private Model(ModelHandle handle) => Handle = handle;

    private delegate nint Generator(OptionsHandle options, nint context, out BytesHandle reply);

    /// <summary>The names of its inputs.</summary>
    public IReadOnlyList<string> Inputs => Names("inputs");

    /// <summary>The names of its outputs.</summary>
    public IReadOnlyList<string> Outputs => Names("outputs");

    /// <summary>The names of the weights that can be trained.</summary>
    public IReadOnlyList<string> Parameters => Names("parameters");

    /// <summary>The class of each output, if that is known.</summary>
    public IReadOnlyList<string> ClassNames => Names("classes");

    internal ModelHandle Handle { get; }

    /// <summary>Reads an .onnx file, or a folder that holds one.</summary>
    public static Model Load(string path, ModelOptions? options = null)
    {
        using var chosen = Options.Open(options);
        Check(onnxgrad_model_load(path, chosen, out var handle));
        return new(handle);
    }

    /// <summary>Reads the bytes of an .onnx file.</summary>
    public static Model Load(ReadOnlySpan<byte> bytes, ModelOptions? options = null)
    {
        using var chosen = Options.Open(options);
        fixed (byte* start = bytes)
        {
            Check(onnxgrad_model_load_bytes(start, (nuint)bytes.Length, chosen, out var handle));
            return new(handle);
        }
    }

    /// <summary>The declared shape of an input or output, with -1 for an open size. Null if there is none.</summary>
    public long[]? Shape(string name)
    {
        Check(onnxgrad_model_declared(Handle, name, out _, out long* sizes, out nuint rank));
        long[]? shape = sizes == null ? null : new ReadOnlySpan<long>(sizes, (int)rank).ToArray();
        GC.KeepAlive(Handle);
        return shape;
    }

    /// <summary>Computes the named tensors, or with none named the model's outputs.</summary>
    public Tensors Run(Tensors inputs, params string[] outputs)
    {
        Check(onnxgrad_model_run(Handle, inputs.Handle, outputs, (nuint)outputs.Length, out var results));
        return new(results);
    }

    /// <summary>The gradients of <see cref="Run"/> for the named inputs and weights, or else the parameters.</summary>
    public Tensors Vjp(Tensors inputs, Tensors outputGradients, params string[] wrt)
    {
        Check(onnxgrad_model_vjp(Handle, inputs.Handle, outputGradients.Handle, wrt, (nuint)wrt.Length, out var results));
        return new(results);
    }

    /// <summary>The answer for each sample of a file, a folder or arrays.</summary>
    public IReadOnlyList<Prediction> Predict(Data data, PredictOptions? options = null)
    {
        using var chosen = Options.Open(options);
        using var samples = data.Open();
        Check(onnxgrad_model_predict(Handle, samples, chosen, out var lines));
        return Prediction.Take(lines);
    }

    /// <summary>The answer for each text.</summary>
    public IReadOnlyList<Prediction> PredictTexts(IEnumerable<string> texts, PredictOptions? options = null)
    {
        string[] all = [.. texts];
        using var chosen = Options.Open(options);
        Check(onnxgrad_model_predict_texts(Handle, all, (nuint)all.Length, chosen, out var lines));
        return Prediction.Take(lines);
    }

    /// <summary>A language model's reply.</summary>
    /// <param name="prompt">A user's turn if there is a chat template, and else the start of the text.</param>
    /// <param name="options">By default, the likeliest tokens are taken.</param>
    /// <param name="onText">Gets each piece of the reply, in order and on this thread.</param>
    /// <param name="cancellationToken">Ends the reply after a piece.</param>
    public string Generate(string prompt, GenerateOptions? options = null, Action<string>? onText = null,
        CancellationToken cancellationToken = default) =>
        Generate(options, onText, cancellationToken, (OptionsHandle chosen, nint context, out BytesHandle reply) =>
            onnxgrad_model_generate(Handle, prompt, chosen, &OnText, context, out reply));

    /// <summary>A language model's reply to the turns of a chat.</summary>
    public string Generate(IEnumerable<Message> messages, GenerateOptions? options = null,
        Action<string>? onText = null, CancellationToken cancellationToken = default)
    {
        var (roles, contents) = Message.Split(messages);
        return Generate(options, onText, cancellationToken, (OptionsHandle chosen, nint context, out BytesHandle reply) =>
            onnxgrad_model_chat(Handle, roles, contents, (nuint)roles.Length, chosen, &OnText, context, out reply));
    }

    /// <summary>Copies of the named weights, or with none named of all that training changes.</summary>
    public Tensors GetWeights(params string[] names)
    {
        Check(onnxgrad_model_get(Handle, names, (nuint)names.Length, out var weights));
        return new(weights);
    }

    /// <summary>Replaces all of these weights, or none.</summary>
    public void SetWeights(Tensors weights) => Check(onnxgrad_model_set(Handle, weights.Handle));

    /// <summary>Gives it a new last layer. Fitting does so by itself for classes that have names.</summary>
    public void ReplaceHead(long classes, ulong seed = 0) => Check(onnxgrad_model_replace_head(Handle, classes, seed));

    /// <summary>Makes one weight of two copies.</summary>
    public void Tie(string kept, string copy) => Check(onnxgrad_model_tie(Handle, kept, copy));

    /// <summary>Writes the same graph, with the current weights.</summary>
    public void Save(string path) => Check(onnxgrad_model_save(Handle, path));

    /// <summary>What <see cref="Save"/> would write.</summary>
    public byte[] ToBytes()
    {
        Check(onnxgrad_model_save_bytes(Handle, out var bytes));
        return Take<byte>(bytes);
    }

    /// <summary>Frees it, once no trainer needs it.</summary>
    public void Dispose() => Handle.Dispose();

    private static string Generate(GenerateOptions? options, Action<string>? onText, CancellationToken token,
        Generator generator)
    {
        token.ThrowIfCancellationRequested();
        using var chosen = Options.Open(options);
        using var callback = new Callback<string>(piece =>
        {
            token.ThrowIfCancellationRequested();
            onText?.Invoke(piece);
        });
        callback.Check(generator(chosen, callback.Context, out var reply), token);
        return TakeText(reply);
    }

    [UnmanagedCallersOnly]
    private static int OnText(byte* piece, nuint size, nint context) =>
        Callback<string>.Call(context, () => Encoding.UTF8.GetString(piece, (int)size)) ? 0 : 1;

    private string[] Names(string kind)
    {
        Check(onnxgrad_model_names(Handle, kind, out var names));
        return Take(names);
    }
}
