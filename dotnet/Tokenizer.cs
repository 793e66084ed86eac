using System.Text;
using static OnnxGrad.Native;

namespace OnnxGrad;

/// <summary>One turn of a chat.</summary>
/// <param name="Role">Such as "system", "user" or "assistant".</param>
/// <param name="Content">What is said.</param>
public sealed record Message(string Role, string Content)
{
    internal static (string[] Roles, string[] Contents) Split(IEnumerable<Message> messages)
    {
        Message[] all = [.. messages];
        return ([.. all.Select(each => each.Role)], [.. all.Select(each => each.Content)]);
    }
}

/// <summary>Turns text into a model's ids, and back.</summary>
public sealed unsafe class Tokenizer : IDisposable
{
    private readonly TokenizerHandle handle;

    /// <summary>Reads a tokenizer.json, or the one in a folder.</summary>
    public Tokenizer(string path) => Check(onnxgrad_tokenizer_load(path, out handle));

    /// <summary>Reads the tokenizer.json beside a model.</summary>
    public Tokenizer(Model model) => Check(onnxgrad_model_tokenizer(model.Handle, out handle));

    /// <summary>The largest id, plus one.</summary>
    public long Size => onnxgrad_tokenizer_size(handle);

    /// <summary>A text's ids, which are never padded or cut.</summary>
    public long[] Encode(string text, bool addSpecialTokens = true)
    {
        byte[] utf8 = Encoding.UTF8.GetBytes(text);
        fixed (byte* start = utf8)
        {
            Check(onnxgrad_tokenizer_encode(handle, start, (nuint)utf8.Length, addSpecialTokens ? 1 : 0, out var ids));
            return Take<long>(ids);
        }
    }

    /// <summary>The text that ids stand for.</summary>
    public string Decode(ReadOnlySpan<long> ids, bool skipSpecialTokens = true)
    {
        fixed (long* start = ids)
        {
            Check(onnxgrad_tokenizer_decode(handle, start, (nuint)ids.Length, skipSpecialTokens ? 1 : 0, out var text));
            return TakeText(text);
        }
    }

    /// <summary>The text that the chat template gives.</summary>
    public string Chat(IEnumerable<Message> messages, bool addGenerationPrompt = false)
    {
        var (roles, contents) = Message.Split(messages);
        Check(onnxgrad_tokenizer_chat(handle, roles, contents, (nuint)roles.Length, addGenerationPrompt ? 1 : 0, out var text));
        return TakeText(text);
    }

    /// <inheritdoc/>
    public void Dispose() => handle.Dispose();
}
